"""The one forward pass: device, precision and batching."""
