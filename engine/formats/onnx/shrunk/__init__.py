"""Quantised and optimised files, rewritten into the plain operators that they were made from.

The weights keep their rounding, but the activations lose theirs. That is faster, and nearer to the
original. It also lets the model stream: a range taken over a whole sequence would need the future.
"""

from voxloom.engine.formats.onnx.shrunk import fused, integer  # noqa: F401
from voxloom.engine.formats.onnx.shrunk.rewriter import Rewriter
from voxloom.engine.formats.options import Options
from voxloom.engine.operators.body import ParsedModel


def restore(source: ParsedModel, options: Options) -> ParsedModel:
    untimed = {port.name for port in source.body.inputs} - options.time.keys()
    rewriter = Rewriter(source.functions.keys(), untimed if options.time else None)
    functions = {
        kind: function._replace(body=Rewriter(source.functions.keys()).body(function.body))
        for kind, function in source.functions.items()
    }
    return source._replace(body=rewriter.body(source.body), functions=functions)
