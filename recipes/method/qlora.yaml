name: qlora
rank: 16
alpha: 32
dropout: 0.0
targets: all-linear
embeddings: auto
experts: false
