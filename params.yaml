# Every setting of the pipeline, at its default. Try another value with
#   dvc exp run -S polish.min_count=10
# The demo runs while everything under `model` and `data` is at its default.
# A list's comment stands above it: beside it, DVC would garble this file on emptying the list.

model:
  source: null # Hub name or directory of the damaged checkpoint
  revision: null # Hub branch, tag or commit

data:
  # labelled texts: a file in any format of docs/files.md, or a list of such files
  train: null
  test: null # texts to label
  texts: null # plain text to learn from; all that a language model needs
  # class names in the order of the model's outputs, if its config lacks them
  labels: null
  text_column: null # a name, or an index in a file without a header; null looks for text and the like
  pair_column: null # the second text of a pair, or the question about a context
  label_column: null # null looks for labels or label, then for class, target and the like
  id_column: null # null looks for id, then for tweet_id and the like, and else numbers the rows from 0
  encoding: utf-8 # of text files
  template: null # builds each text from columns named in braces, instead of text_column
  # columns of real values to predict, instead of a class
  targets: null
  # for multiple choice, the columns that hold the choices
  choice_columns: null
  # for span classification, the spans' names; null reads a column of lists called spans
  span_columns: null
  unanswerable: false # a question may have no answer in its context, as in SQuAD 2.0
  max_megabytes: null # of train or test texts, which are held in memory; null is 8 for each GiB of memory
  max_rows: null # the same, in rows; null is 62,500 for each GiB
  min_sample_megabytes: 2.0 # `texts` is sampled down to what training can read, but not below this
  added_token_passages: 24 # that sample also keeps this many passages with each added token
  sample_seed: 0 # draws that sample

demo:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english # the healthy model to damage
  revision: 714eb0fa89d2f80546fda750413ed43d93601a13 # its Hub commit
  damage: 0.4 # fraction of the rows to zero
  break_special: true # zero [CLS] and [SEP] too; false keeps them
  train_size: 2000 # labelled tweets; the rest are the test split
  seed: 23 # chooses the rows and the split

cv:
  # one stage each; [0, 1, 2] is three folds
  folds: [0, 1, 2, 3, 4]
  seed: 0 # shuffles the texts into folds
  group_column: null # rows with the same value in this column are in the same fold
  stratify_column: null # every fold gets the same distribution of this column; null is the label

runtime:
  device: auto # auto, cpu, cuda or mps
  precision: auto # auto, fp32, bf16, fp16 or int8, for the frozen layers' products
  max_length: null # tokens in a sequence; null is the model's limit for predictions: see docs/files.md

detect:
  automatic: true # false repairs only the tokens named below
  suspects: false # repair the rows that only look under-trained, too
  # tokens to treat as broken
  tokens: []
  # the same, by id
  ids: []
  # tokens never to treat as broken
  ignore: []
  typical_norm: null # the norm of a healthy row; null infers it from the model's other weights
  min_norm: 0.01 # a row is near zero below this fraction of the typical norm
  max_norm: 5.0 # exploded above this multiple of it, and shrunk if many are as far below
  min_copies: 3 # this many rows with the same values are broken
  zero_share: 0.05 # a row is partly zeroed if its fraction of zeros exceeds the usual by this

# A healthy model to take rows from. Outside the Broken BERT rules.
donor:
  source: null # its Hub name or directory; best is the damaged model's base or an earlier checkpoint
  revision: null # Hub branch, tag or commit
  # ridge penalties to try for the regression from the donor's rows to the model's
  alphas: [0.01, 0.1, 1.0, 10.0, 100.0]
  min_explained_variance: 0.9 # of held-out intact rows, at which the donor's rows are final

spell_prior:
  enabled: true # false leaves the broken rows as they are
  method: ridge # ridge, mean or substrings; the keys below are for ridge
  max_ngram: 7 # longest character n-gram used as a feature
  alpha: 4.0 # ridge penalty
  # widths of the token-id bins used as features
  id_bins: [50, 250, 1000]
  spread: 1.3 # scales each estimate's deviation from the mean row
  paired_alpha: 1.0 # ridge penalty of the map from another table in which the token is intact
  reserved_noise: 0.7 # added to reserved tokens' estimates, in standard deviations of each column
  relatives: 16 # lexical neighbors (similarly spelled tokens) to blend first; 0 is plain ridge
  relatives_hidden_size: 48 # of the network that weights those neighbors
  relatives_steps: 300 # its maximum number of optimizer steps
  relatives_batch_size: 256 # intact rows per step
  relatives_lr: 0.01 # AdamW's initial learning rate
  relatives_weight_decay: 0.05 # AdamW's weight decay
  seed: 0 # for that network and the noise

structure_prior:
  enabled: true # recover [CLS] and [SEP], a mask or a decoder's start token, from the intact weights
  steps: 60 # for training [SEP], a mask or a start token
  lr: 0.003 # scaled by the magnitude of the model's rows
  batch_size: 4 # texts per step
  text_length: 24 # tokens per text for training [SEP]
  min_sink_attention: 0.25 # mean attention from the upper layers that makes a token an attention sink
  max_sink_attention: 0.8 # a run in which one layer gives [SEP] this much is retried with another seed
  max_attempts: 10 # maximum number of such runs
  query_text_length: 16 # tokens per text for training a mask or start token
  query_lr_scale: 100.0 # multiplies lr for that token
  query_negatives: 2000 # expected number of intact tokens in its sampled softmax
  seed: 0 # orders the texts

output_prior:
  enabled: true # calibrate a language model's estimated rows to the probabilities of similar tokens
  text_count: 96 # random texts from which the final hidden states are collected
  text_length: 40 # tokens per random text
  iterations: 12 # joint refinements of the logit shifts
  max_ngram: 3 # longest character n-gram in the regression of a token's log-probability
  alpha: 3.0 # ridge penalty of that regression
  # widths of its token-id bins
  id_bins: [20, 100, 500, 2500]
  prior_count: 1.0 # pseudo-count of that estimate, when it is combined with counts from texts
  whitening: 0.5 # exponent of the whitening that preconditions output rows in training; 0 is off
  tied_whitening: 0.3 # the same, for tied embeddings
  seed: 0 # samples the random texts

pieces_prior:
  enabled: true # distill each added word's row from its original subwords
  contexts: null # short texts per word; null is 48, or 12 for a decoder
  left_length: 8 # maximum tokens before the word in a context
  right_length: 10 # maximum tokens after it
  max_steps: 2000 # ends the training early if there are very many words
  lr: 0.07 # Adam's peak learning rate, in standard deviations of the table's values
  batch_size: 16 # contexts per step
  warmup: 0.05 # fraction of the steps over which lr rises
  pooled_weight: 16.0 # weight of the pooled state's cosine loss, relative to the per-token loss
  compared_tokens: 4096 # most probable tokens on which a language model's logits are compared
  output_mix: 0.3 # interpolates a word's output row from its first subword's (0) to their mean (1)
  tied_output_mix: 0.5 # the same, for tied embeddings
  continuation_weight: 0.25 # multiplies the later subwords' log-probability, to offset the word's logit
  max_continuation_loss: 8.0 # maximum magnitude of that offset, in nats
  seed: 0 # samples the contexts

context_prior:
  enabled: true # learn from all the given texts, without labels
  method: masked # masked, or inversion (ridge regression, no gradients)
  min_count: 5 # a row is trained if its token is in this many texts
  depth: 0.75 # fraction of the layers after which the hidden state is read; a tagger takes 2/3 of it
  mask_rate: 0.3 # fraction of the tokens to mask
  subsampling_count: 150 # tokens that occur more often than this are masked at a lower rate
  epochs: 3.0 # passes over the texts; a tagger takes a third of them
  max_steps: 1000 # ends the training early on a large corpus
  lr: 0.0025 # for the rows, scaled by their magnitude
  warmup: 0.15 # fraction of the steps over which lr rises
  weight_decay: 1.3 # decays each row towards its initial estimate
  batch_size: 32 # texts per step
  text_length: 40 # longer texts are split into chunks of at most this many tokens
  full_step_count: 30 # rows in fewer texts get a lower learning rate; 0 is off
  separator_lr_scale: 0.3 # multiplies lr for [SEP]
  head_lr: 0.001 # for the temporary masked-token head
  head_bias_lr_scale: 10.0 # multiplies head_lr for its bias
  head_init_scale: 0.25 # scales its initial weights
  head_texts: 1500 # chunks without a trained row are added to the training set up to this size
  head_vocabulary_size: 8000 # most frequent tokens that the head predicts
  inversion_alpha: 0.5 # ridge penalty per hidden state, for the method inversion
  cooccurrence_window: 6 # tokens on each side that count towards the co-occurrence features
  cooccurrence_alpha: 2.0 # ridge penalty of the regression from those features to rows
  cooccurrence_half_count: 10 # occurrences at which that estimate has a confidence of 0.5
  cooccurrence_weight: 0.5 # fraction of the earlier estimate that it replaces at full confidence
  cooccurrence_spread: 1.3 # scales its deviation from the mean row
  rehearsal_steps: 150 # for the residual correction of a tagger's or embedder's estimates; 0 is off
  rehearsal_lr: 0.003 # its peak learning rate
  rehearsal_warmup: 0.06 # fraction of its steps over which that rises
  rehearsal_batch_size: 14 # texts per step
  rehearsal_hidden_size: 64 # of the correction network
  rehearsal_fraction: 0.35 # of the texts' intact tokens, which are treated as broken to train it
  rehearsal_half_count: 100 # occurrences at which a row gets half of the correction
  seed: 0 # orders and masks the texts

polish:
  best_start: true # start from an earlier step, or from no repair, if that scores clearly better
  check_labels: true # refuse labels that fit the model's outputs far better in another order
  rows: frequent # frequent, or special for [CLS] and [SEP] alone
  min_count: 2 # a row is trained if its token is in this many labelled texts
  epochs: 1.0 # passes over the labelled texts; 0 is a label-free repair
  lr: 0.0009 # Adam's peak learning rate
  scale_lr: true # scale lr by the magnitude of the model's rows relative to BERT's
  batch_size: 16 # texts per step
  warmup: 0.1 # fraction of the steps over which lr rises
  schedule: linear # how lr then falls to 0: linear, cosine, or constant for not at all
  normalise: true # give every step's gradient the same norm
  weight_decay: 0.0 # AdamW's; it decays a row towards its value after the priors
  dropout: false # keep the model's dropout enabled
  class_weights: balanced # balanced or none
  min_weight: 0.0 # clips the balanced weights from below
  max_weight: null # and from above
  full_step_count: 20 # rows in fewer texts get a lower learning rate; 0 is off
  patience: 0 # stop after this many epochs without a better validation loss; 0 is off
  validation_share: 0.1 # fraction of the training split, held out if patience is above 0
  awp: 0.0 # adversarial weight perturbation, as a fraction of each matrix's norm; 0 is off
  awp_start: 0.5 # fraction of the steps after which it begins
  pseudo_labels: false # train again, with the test texts labelled by the first fit
  pseudo_confidence: 0.8 # minimum probability of a pseudo-label; regression uses them all
  share_steps: true # the folds resume from common snapshots of a single epoch's first steps
  seed: 0 # orders the texts, seeds dropout and draws the validation texts

# The polish of a language model, which learns from plain text. It takes polish.seed and best_start.
language:
  epochs: 1.5 # passes over the texts; 0 only fits the output rows to the tokens' counts
  max_steps: 2000 # ends the training early on a large corpus
  lr: 0.05 # Adam's peak learning rate, in standard deviations of the table's values
  warmup: 0.05 # fraction of the steps over which lr rises
  batch_size: 8 # windows of text per step
  full_step_count: 20 # rows that occur less often get a lower learning rate
  softmax_count: 16.0 # a token with this many occurrences is always in the sampled softmax
  softmax_smoothing: 0.3 # pseudo-count that gives unseen tokens a sampling probability
  copying_min_loss: 0.08 # an encoder-decoder trains the rows with a larger loss in copying texts
  copying_max_steps: 100 # replaces max_steps for that training
  copying_lr_scale: 2.0 # multiplies lr for it
  copying_text_length: 24 # tokens per copied text
  scored_texts: 128 # the sample of the texts on which perplexity is measured

# Training more than the broken rows, in the same loop. Outside the Broken BERT rules.
finetune:
  layers: 0 # unfreeze the head and up to this many layers from the top
  new_head: false # train a fresh head for the classes or targets in data.train
  task: null # of the new head, if the data settings do not tell: see docs/tasks.md
  target_tokens: false # read each output at a learned token of its own
  lr: 3.0e-05 # for the top layer
  head_lr: 0.0003 # for the head
  layer_decay: 1.0 # each layer's lr as a fraction of that of the layer above
  recalibrate: false # remove the class weights' bias from the head, for MAP@k and log loss

# A second head on the pooled embedding. Outside the rules.
probe:
  method: none # none, ridge or svr
  weight: 0.5 # its weight in the blend with the model's outputs
  penalty: 1.0 # Ridge's alpha per feature, or 1 / C for SVR

submit:
  source: final # final, or folds for the fold models' mean logits, which is outside the rules
  top_k: 1 # classes to give for each text; above 1, it is scored as MAP@k too
  probabilities: false # add a column per class, and score log loss too
  sample: null # a competition's sample submission, whose header the output takes

# Combining finished experiments. Outside the rules.
ensemble:
  # DVC experiment names, branches or commits
  experiments: []
  method: weighted # weighted, mean, or stacked for logistic or ridge regression
  penalty: 50.0 # for the stacker, which would otherwise magnify the noise between members
  class_weights: balanced # balanced suits macro-F1; none suits MAP@k and log loss

report:
  resamples: 2000 # for the bootstrap intervals
  seed: 0 # for the resampling
