"""These experiments measure the step time and perplexity of whole models in which only the attention is swapped."""
