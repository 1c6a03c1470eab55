"""`donor`: copying or mapping rows from a healthy model."""
