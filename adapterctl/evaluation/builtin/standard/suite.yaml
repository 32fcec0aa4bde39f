description: >-
  Public benchmarks through lm-eval, for models of a few billion parameters and up.
  It needs the lm-eval extra, and downloads its data from the Hub.
# These decide on accuracy, so a margin must suit its task's size. Each is wide enough for an
# adapter that does no harm, and flips one answer in eight, to pass nineteen times in twenty.
tasks:
  - {name: mmlu, kind: lm-eval, shots: 5, metric: acc, max_drop: 0.02}
  - {name: hellaswag, kind: lm-eval, metric: acc_norm, max_drop: 0.02}
  - {name: lambada_openai, kind: lm-eval, metric: acc, max_drop: 0.02}
  - {name: arc_easy, kind: lm-eval, metric: acc_norm, max_drop: 0.03}
  - {name: piqa, kind: lm-eval, metric: acc_norm, max_drop: 0.03}
  - {name: arc_challenge, kind: lm-eval, metric: acc_norm, max_drop: 0.04}
  - {name: winogrande, kind: lm-eval, metric: acc, max_drop: 0.04}
