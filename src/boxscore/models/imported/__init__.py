"""Convert another tool's ONNX detector to a graph with the inputs and outputs of a trained model's.

`loading` reads the file, `exporters` recognizes its tool, and `spec` joins that with the user's flags.
`conversion` then adds `preprocessing` and `postprocessing` to the graph. Nothing here imports torch.
"""
