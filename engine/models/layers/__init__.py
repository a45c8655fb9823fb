"""The kinds of layer, one to a file. Each says how it is checked, sized, sharded, cached and built.

None imports torch, so a process without it can check and size a model. Tensors come from the `LayerBuilder`.
"""
