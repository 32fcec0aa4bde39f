description: >-
  General ability of a causal language model: knowledge, reasoning, arithmetic, instructions, prose,
  code and other languages. The items are model-written and model-labelled.
tasks:
  - name: knowledge
    kind: choice
    data: knowledge.jsonl
    prompt: "Question: {question}\nAnswer:"
    choices: choices
    answer: answer
    answer_as: index
    metric: logprob
    max_drop: 1.0
  - name: reasoning
    kind: choice
    data: reasoning.jsonl
    prompt: "Question: {question}\nAnswer:"
    choices: choices
    answer: answer
    answer_as: index
    metric: logprob
    max_drop: 1.0
  - name: arithmetic
    kind: choice
    data: arithmetic.jsonl
    prompt: "Question: {question}\nAnswer:"
    choices: choices
    answer: answer
    answer_as: index
    metric: logprob
    max_drop: 1.0
  - name: instructions
    kind: choice
    data: instructions.jsonl
    prompt: "Instruction: {instruction}\nResponse:"
    choices: choices
    answer: answer
    answer_as: index
    metric: logprob
    max_drop: 1.0
  - name: prose
    kind: text
    data: prose.jsonl
    prompt: "{opening}"
    completion: "{rest}"
    metric: bits_per_byte
    max_drop: 0.1
  - name: code
    kind: text
    data: code.jsonl
    prompt: "{opening}"
    completion: "{rest}"
    metric: bits_per_byte
    max_drop: 0.1
  - name: languages
    kind: text
    data: languages.jsonl
    prompt: "{opening}"
    completion: "{rest}"
    metric: bits_per_byte
    max_drop: 0.1
