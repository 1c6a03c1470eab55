# Each recipe lists the settings in which it differs from params.yaml's defaults.
# PyYAML reads YAML 1.1, where a float needs its dot: write 1.0e-4, not 1e-4.

shared:
  spelling_only: &spelling_only
    structure_prior.enabled: false
    output_prior.enabled: false
    pieces_prior.enabled: false
    context_prior.enabled: false
    # A published method is reproduced as it is, even where an earlier state scores better.
    polish.best_start: false
  no_polish: &no_polish
    polish.epochs: 0.0
  ridge: &ridge
    <<: *spelling_only
    spell_prior.max_ngram: 4
    spell_prior.alpha: 3.0
    spell_prior.id_bins: []
    spell_prior.relatives: 0
    spell_prior.spread: 1.0
  reference: &reference
    <<: *ridge
    polish.min_count: 20
    polish.epochs: 4.0
    polish.lr: 1.0e-3
    polish.scale_lr: false
    polish.batch_size: 32
    polish.warmup: 0.0
    polish.schedule: constant
    polish.normalise: false
    polish.dropout: true
    polish.class_weights: none
    polish.full_step_count: 0
  fine_tuning: &fine_tuning
    finetune.new_head: true
    finetune.layers: 24
    polish.schedule: cosine
    polish.weight_decay: 0.01
    polish.dropout: true
    submit.source: folds

# These change only broken rows.
repair:
  default: {}
  label-free: *no_polish
  zeros: {<<: [*spelling_only, *no_polish], spell_prior.enabled: false}
  mean: {<<: [*spelling_only, *no_polish], spell_prior.method: mean}
  substrings: {<<: [*spelling_only, *no_polish], spell_prior.method: substrings}
  spelling: {<<: [*ridge, *no_polish]}
  inversion: {<<: [*ridge, *no_polish], context_prior.enabled: true, context_prior.method: inversion}
  special-rows: {<<: *reference, polish.rows: special}
  all-rows: {<<: *reference, polish.min_count: 1}
  reference: *reference
  pseudo-labels: {<<: *reference, polish.pseudo_labels: true}

# These train a new head and the layers below it.
fine_tuning:
  map:
    <<: *fine_tuning
    finetune.lr: 1.0e-4
    finetune.head_lr: 1.0e-3
    finetune.recalibrate: true
    polish.epochs: 3.0
    polish.patience: 1
    polish.min_weight: 0.5
    polish.max_weight: 10.0
    submit.top_k: 3
    ensemble.class_weights: none
  feedback:
    <<: *fine_tuning
    finetune.target_tokens: true
    finetune.lr: 1.0e-4
    finetune.layer_decay: 0.9
    polish.epochs: 2.0
    polish.dropout: false
    polish.awp: 2.0e-4
    polish.awp_start: 0.75
    probe.method: ridge
  gap:
    <<: *fine_tuning
    finetune.task: pronoun_answer
    finetune.layers: 6
    finetune.lr: 1.0e-4
    finetune.head_lr: 1.0e-3
    polish.epochs: 2.0
    polish.schedule: linear
    polish.class_weights: none
    submit.probabilities: true
    ensemble.method: mean
    ensemble.class_weights: none
