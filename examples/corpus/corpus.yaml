# A corpus of Outlast's own manual and source:
#   outlast corpus build examples/corpus/corpus.yaml
# Paths start at this file's folder. docs/corpus.md has every field.
sources:
  - {name: manual, uri: ../../docs/*.md, domain: prose}
  - {name: engine, uri: ../../workloads/**/*.py, domain: code, kind: code}
  - {name: operator, uri: ../../operator/**/*.py, domain: code, kind: code}
weights: {prose: 0.4, code: 0.6}
tokens: 1M
tokenizer: {vocabSize: 4096}
output: ../../runs/corpus
