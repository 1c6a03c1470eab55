# A stage lists the settings that it reads, its data, and its code. A test checks these lists.
# A step's output holds the digest of its predecessor's, so one dependency covers the whole chain.
# `prepare` digests the code of the tasks in use into artifacts/inputs.
stages:
  prepare:
    desc: Check the settings and inputs, and assign the folds. Inputs are not DVC dependencies, so it always runs.
    cmd: python -m stages prepare
    always_changed: true
    outs: [artifacts/inputs/setup, artifacts/inputs/texts, artifacts/inputs/labels, artifacts/inputs/ids.json,
      artifacts/inputs/members.json, artifacts/inputs/model_files.json, artifacts/inputs/demo_truth.json,
      artifacts/folds.json]
  detect:
    desc: Find the broken rows, encode the texts, and score the unrepaired model.
    cmd: python -m stages detect
    params: [runtime, detect, finetune.new_head]
    deps: [artifacts/inputs/setup, artifacts/inputs/texts, artifacts/inputs/demo_truth.json,
      stages/detect.py, embedding_repair/detection,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/damage.json, artifacts/examples.json, artifacts/baselines.json]

  donor:
    desc: Take rows from a healthy model, if one is named.
    cmd: python -m stages donor
    params: [runtime, detect, spell_prior, donor.alphas, donor.min_explained_variance]
    deps: [artifacts/inputs/setup, artifacts/damage.json, artifacts/examples.json,
      stages/donor.py, embedding_repair/steps/donor, embedding_repair/estimators,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/donor]
  spell_prior:
    desc: Estimate every broken row from its remaining values and its token's spelling.
    cmd: python -m stages spell_prior
    params: [runtime, detect, spell_prior]
    deps: [artifacts/donor, stages/spell_prior.py, embedding_repair/steps/spelling, embedding_repair/estimators,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/spell_prior]
  structure_prior:
    desc: Recover [CLS], [SEP], a mask or a decoder start token from the intact weights.
    cmd: python -m stages structure_prior
    params: [runtime, detect, spell_prior, structure_prior]
    deps: [artifacts/spell_prior, stages/structure_prior.py, embedding_repair/steps/special_tokens,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/structure_prior]
  output_prior:
    desc: Calibrate the logits of a language model's estimated output rows.
    cmd: python -m stages output_prior
    params: [runtime, detect, spell_prior, output_prior]
    deps: [artifacts/structure_prior, stages/output_prior.py, embedding_repair/steps/logit_calibration,
      embedding_repair/estimators, stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/output_prior]
  pieces_prior:
    desc: Distill each added word's original subwords into its row.
    cmd: python -m stages pieces_prior
    params: [runtime, detect, spell_prior, output_prior, pieces_prior]
    deps: [artifacts/output_prior, stages/pieces_prior.py, embedding_repair/steps/distillation,
      embedding_repair/estimators, stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/pieces_prior]
  context_prior:
    desc: Train frequent rows to fit their contexts, without labels.
    cmd: python -m stages context_prior
    params: [runtime, detect, spell_prior, context_prior]
    deps: [artifacts/pieces_prior, stages/context_prior.py, embedding_repair/steps/context,
      embedding_repair/estimators, stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/context_prior]

  polish_shared:
    desc: Take the optimizer steps of the polish that the folds have in common.
    cmd: python -m stages polish_shared
    params: [runtime, polish, finetune]
    deps: [artifacts/context_prior, artifacts/baselines.json, artifacts/inputs/labels, artifacts/folds.json,
      stages/polish_shared.py, embedding_repair/steps/polish,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/polish_shared]
  polish_fold:
    foreach: ${cv.folds}
    do:
      desc: Polish on the other folds, and predict this one.
      cmd: python -m stages polish_fold ${item}
      params: &polish_params [runtime, detect, spell_prior, output_prior, polish, language, finetune]
      deps: [artifacts/context_prior, artifacts/baselines.json, artifacts/inputs/labels, artifacts/folds.json,
        artifacts/polish_shared, stages/polish_fold.py, embedding_repair/steps/polish, embedding_repair/estimators,
        stages/support, embedding_repair/core, embedding_repair/pipeline]
      outs: ["artifacts/polish_fold/${item}"]
  aggregate_cv:
    desc: Score every step on the same folds, with any probe blended in.
    cmd: python -m stages aggregate_cv
    params: [runtime, cv.folds, polish.class_weights, finetune, probe, submit.top_k]
    deps: [artifacts/context_prior, artifacts/baselines.json, artifacts/inputs/labels, artifacts/inputs/texts,
      artifacts/folds.json, artifacts/polish_fold, stages/aggregate_cv.py, embedding_repair/evaluation,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/out_of_fold.json, artifacts/guesses]
    metrics: [metrics/cv.json: {cache: false}]
    plots:
      - metrics/plots/steps.json: {cache: false, template: bar_horizontal, x: score, y: step, title: Score at each step}
      - metrics/plots/folds.json: {cache: false, template: scatter, x: fold, y: score, title: Score in each fold}
      - metrics/plots/polish_loss.json: {cache: false, x: step, y: loss, title: Polish loss}
  final_fit:
    desc: Polish on all the labelled texts.
    cmd: python -m stages final_fit
    params: *polish_params
    deps: [artifacts/context_prior, artifacts/baselines.json, artifacts/inputs/labels,
      stages/final_fit.py, embedding_repair/steps/polish, embedding_repair/estimators,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/final_fit]

  submit:
    desc: Predict the test texts.
    cmd: python -m stages submit
    params: [runtime, polish.best_start, polish.epochs, finetune.target_tokens, probe, submit]
    deps: [artifacts/context_prior, artifacts/baselines.json, artifacts/inputs/labels, artifacts/inputs/texts,
      artifacts/inputs/ids.json, artifacts/inputs/demo_truth.json, artifacts/folds.json, artifacts/polish_fold,
      artifacts/final_fit, artifacts/out_of_fold.json,
      stages/submit.py, embedding_repair/data, embedding_repair/evaluation, embedding_repair/validation,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/submission.csv, artifacts/logits.json]
    metrics: [metrics/submission.json: {cache: false}]
  ensemble:
    desc: Combine finished experiments, if any are named.
    cmd: python -m stages ensemble
    params: [ensemble, submit]
    deps: [artifacts/inputs/setup, artifacts/inputs/texts, artifacts/inputs/labels, artifacts/inputs/ids.json,
      artifacts/inputs/members.json, artifacts/logits.json,
      stages/ensemble.py, embedding_repair/data, embedding_repair/evaluation, stages/support, embedding_repair/core]
    outs: [artifacts/ensemble]
    metrics: [metrics/ensemble.json: {cache: false}]
  export:
    desc: Write the repaired model and the report. The patches rebuild the model in seconds.
    cmd: python -m stages export
    params: [runtime, detect, donor, spell_prior, structure_prior, output_prior, pieces_prior, context_prior,
      polish, language, finetune, report]
    deps: [artifacts/context_prior, artifacts/baselines.json, artifacts/inputs/labels, artifacts/inputs/texts,
      artifacts/inputs/model_files.json, artifacts/folds.json, artifacts/polish_fold, artifacts/final_fit,
      artifacts/guesses, stages/export.py, embedding_repair/export, embedding_repair/report,
      embedding_repair/evaluation, embedding_repair/validation,
      stages/support, embedding_repair/core, embedding_repair/pipeline]
    outs: [artifacts/export: {cache: false}, artifacts/report.html, artifacts/figures]
  report:
    desc: Log to MLflow, and write metrics/results.md. The store is not a DVC dependency, so it always runs.
    cmd: python -m stages report
    always_changed: true
    deps: [artifacts/figures, artifacts/ensemble, metrics/submission.json]
