name: orpo
beta: 0.1
