name: dpo
beta: 0.1
loss: sigmoid
label_smoothing: 0
sft_weight: 0
reference: null
