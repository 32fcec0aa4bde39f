description: >-
  General ability of a causal language model: knowledge, reasoning, arithmetic, instructions, prose,
  code and other languages. The items are model-written and model-labelled.
# docs/general-suite.md says how the margins were chosen.
tasks:
  - name: questions
    kind: choice
    data: questions.jsonl
    prompt: "Question: {question}\nAnswer:"
    choices: choices
    answer: answer
    answer_as: index
    metric: prob
    max_drop: 0.06
  - name: prose
    kind: text
    data: prose.jsonl
    prompt: "{opening}"
    completion: "{rest}"
    metric: bits_per_byte
    max_drop: 0.05
  - name: code
    kind: text
    data: code.jsonl
    prompt: "{opening}"
    completion: "{rest}"
    metric: bits_per_byte
    max_drop: 0.15
  - name: languages
    kind: text
    data: languages.jsonl
    prompt: "{opening}"
    completion: "{rest}"
    metric: bits_per_byte
    max_drop: 0.10
