# Configs that let `shardfit plan` work offline and without a token. They are right for sizing only: token ids and
# dropout rates are the class defaults. Training always reads the model's own config.
# An image-text model also has a `processor` folder: its image settings, and a tokenizer that knows only the image tokens.
bigcode/starcoder: starcoder
databricks/dbrx-instruct: dbrx-instruct
google/gemma-2-9b: gemma-2-9b
huggyllama/llama-13b: llama-13b
huggyllama/llama-30b: llama-30b
meta-llama/Llama-2-7b-hf: llama-2-7b
meta-llama/Llama-2-70b-hf: llama-2-70b
meta-llama/Llama-3.1-8B: llama-3.1-8b
meta-llama/Llama-3.1-70B: llama-3.1-70b
mistralai/Mistral-7B-v0.1: mistral-7b-v0.1
mistralai/Mixtral-8x7B-v0.1: mixtral-8x7b
Qwen/Qwen2.5-7B: qwen2.5-7b
Qwen/Qwen3-8B: qwen3-8b
Qwen/Qwen3-30B-A3B: qwen3-30b-a3b
Qwen/Qwen3-VL-8B-Instruct: qwen3-vl-8b
Qwen/Qwen3.5-9B: qwen3.5-9b
deepseek-ai/DeepSeek-V3: deepseek-v3
google/gemma-3-27b-it: gemma-3-27b
nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16: nemotron-3-nano-30b-a3b
openai/gpt-oss-20b: gpt-oss-20b
openai/gpt-oss-120b: gpt-oss-120b
