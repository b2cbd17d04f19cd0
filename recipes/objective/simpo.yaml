name: simpo
beta: 2.0
margin: 0.5
