"""Open MODEL, and find the true count of its parameters where the formula does not know it."""

import argparse
import contextlib

from gputop.estimate.models.model import Model, as_classifier, open_model, recounted_as_built, recounted_from_headers
from gputop.pytorch.trace.client import Tracer
from gputop.pytorch.trace.traced import ModelSource, TorchMissingError, UntraceableError


def model_of(args: argparse.Namespace, tracer: Tracer) -> Model:
    """Open the model that the MODEL argument names.

    If gputop's memory formula does not know its architecture, its parameters are counted by building its class in
    transformers (unless --formula forbids that), or else from its checkpoint's headers.
    """
    model = open_model(args.model)
    if args.labels:
        model = as_classifier(model, args.labels)
    if not (model.unknown and model.config):
        return model
    if not args.formula:
        tracer.source = ModelSource(model.config)
        with contextlib.suppress(TorchMissingError, UntraceableError):  # a later trace reports the same error
            return recounted_as_built(model, *tracer.build())
    return recounted_from_headers(model)
