"""Classify a pile of images without training. The names below are the whole public API."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from embedstore.errors import EmbedstoreError, SpaceMismatch

if TYPE_CHECKING:
    from embedstore.jobs.calibrate import Calibration, calibrate
    from embedstore.jobs.classify import ClassifySummary, classify
    from embedstore.jobs.compare_templates import TemplateComparison, compare_templates
    from embedstore.jobs.duplicates import duplicates
    from embedstore.jobs.encode import EncodeSummary, encode_images
    from embedstore.jobs.evaluate import Evaluation, evaluate
    from embedstore.jobs.info import IndexInfo, StoreInfo, info
    from embedstore.jobs.prototypes import PrototypeSummary, build_prototypes
    from embedstore.jobs.refine import RefineSummary, refine
    from embedstore.jobs.report import report
    from embedstore.jobs.search import search
    from embedstore.jobs.sql import sql
    from embedstore.jobs.train import TrainingSummary, train
    from embedstore.jobs.verify import Verification, verify

__all__ = [
    "Calibration",
    "ClassifySummary",
    "EmbedstoreError",
    "EncodeSummary",
    "Evaluation",
    "IndexInfo",
    "PrototypeSummary",
    "RefineSummary",
    "SpaceMismatch",
    "StoreInfo",
    "TemplateComparison",
    "TrainingSummary",
    "Verification",
    "build_prototypes",
    "calibrate",
    "classify",
    "compare_templates",
    "duplicates",
    "encode_images",
    "evaluate",
    "info",
    "refine",
    "report",
    "search",
    "sql",
    "train",
    "verify",
]

# Each job is imported when first used, so that none pays for, or even needs, the libraries of another.
_JOBS = {
    "classify": ("classify", "ClassifySummary"),
    "encode": ("encode_images", "EncodeSummary"),
    "evaluate": ("evaluate", "Evaluation"),
    "info": ("info", "IndexInfo", "StoreInfo"),
    "prototypes": ("build_prototypes", "PrototypeSummary"),
    "sql": ("sql",),
    "verify": ("verify", "Verification"),
    "train": ("train", "TrainingSummary"),
    "calibrate": ("calibrate", "Calibration"),
    "compare_templates": ("compare_templates", "TemplateComparison"),
    "search": ("search",),
    "duplicates": ("duplicates",),
    "report": ("report",),
    "refine": ("refine", "RefineSummary"),
}

logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for job, names in _JOBS.items():
            if name in names:
                return getattr(importlib.import_module(f"embedstore.jobs.{job}"), name)
        raise AttributeError(f"module 'embedstore' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
