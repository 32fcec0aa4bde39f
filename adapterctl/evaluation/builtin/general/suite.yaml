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
    metric: logprob
    max_drop: 0.25
  - name: reasoning
    kind: choice
    data: reasoning.jsonl
    prompt: "Question: {question}\nAnswer:"
    choices: choices
    answer: answer
    metric: logprob
    max_drop: 0.25
  - name: arithmetic
    kind: choice
    data: arithmetic.jsonl
    prompt: "Question: {question}\nAnswer:"
    choices: choices
    answer: answer
    metric: logprob
    max_drop: 0.25
  - name: instructions
    kind: choice
    data: instructions.jsonl
    prompt: "Instruction: {instruction}\nResponse:"
    choices: choices
    answer: answer
    metric: logprob
    max_drop: 0.25
  - name: prose
    kind: text
    data: prose.jsonl
    text: "{text}"
    metric: bits_per_byte
    max_drop: 0.1
  - name: code
    kind: text
    data: code.jsonl
    text: "{text}"
    metric: bits_per_byte
    max_drop: 0.1
  - name: languages
    kind: text
    data: languages.jsonl
    text: "{text}"
    metric: bits_per_byte
    max_drop: 0.1
