from .analysis.comparison import Comparison as Comparison
from .analysis.scoring import Evaluation as Evaluation
from .encoding.run import EncodeSummary as EncodeSummary
from .errors import (
    EmbedstoreError as EmbedstoreError,
    Locked as Locked,
    NoPromise as NoPromise,
    SpaceMismatch as SpaceMismatch,
)
from .jobs.attach import AttachSummary as AttachSummary, attach as attach
from .jobs.build_search import build_search as build_search
from .jobs.calibrate import Calibration as Calibration, calibrate as calibrate
from .jobs.classifier import Classifier as Classifier
from .jobs.classify import ClassifySummary as ClassifySummary, classify as classify
from .jobs.compare_templates import TemplateComparison as TemplateComparison, compare_templates as compare_templates
from .jobs.discover import discover as discover
from .jobs.duplicates import duplicates as duplicates
from .jobs.embedder import Embedder as Embedder
from .jobs.encode import encode_images as encode_images
from .jobs.evaluate import evaluate as evaluate
from .jobs.export import ExportSummary as ExportSummary, export as export
from .jobs.history import UndoSummary as UndoSummary, history as history, undo as undo
from .jobs.import_vectors import ImportSummary as ImportSummary, import_vectors as import_vectors
from .jobs.info import IndexInfo as IndexInfo, StoreInfo as StoreInfo, info as info
from .jobs.label import LabelSummary as LabelSummary, label as label
from .jobs.predict import predict as predict
from .jobs.prototypes import PrototypeSummary as PrototypeSummary, build_prototypes as build_prototypes
from .jobs.refine import RefineSummary as RefineSummary, refine as refine
from .jobs.relocate import RelocateSummary as RelocateSummary, relocate as relocate
from .jobs.remove import RemoveSummary as RemoveSummary, remove as remove
from .jobs.report import report as report
from .jobs.search import Searcher as Searcher, search as search
from .jobs.sql import sql as sql
from .jobs.suggest import suggest as suggest
from .jobs.tag import TagSummary as TagSummary, tag as tag
from .jobs.train import train as train
from .jobs.verify import Verification as Verification, verify as verify
from .notebook.display import Gallery as Gallery, show as show
from .notebook.store import Store as Store
from .retrieval.maintenance import SearchSummary as SearchSummary
from .retrieval.queries import Like as Like
from .training.run import TrainingSummary as TrainingSummary
from .web.commands import ReviewSummary as ReviewSummary, review as review, serve as serve
