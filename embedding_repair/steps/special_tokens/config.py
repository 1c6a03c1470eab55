from embedding_repair.core.config import ConfigSection, Count, OpenFraction, Positive, Seed, Size


class SpecialTokenConfig(ConfigSection):
    enabled: bool = True
    steps: Count = 60
    lr: Positive = 3e-3
    batch_size: Size = 4
    text_length: Size = 24
    min_sink_attention: OpenFraction = 0.25
    max_sink_attention: OpenFraction = 0.8
    max_attempts: Size = 10
    query_text_length: Size = 16
    query_lr_scale: Positive = 100.0
    query_negatives: Size = 2000
    seed: Seed = 0
