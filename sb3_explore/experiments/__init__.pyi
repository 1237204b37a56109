from .comparing.comparison import Comparison as Comparison
from .comparing.runner import compare as compare
from .exporting.writing import export as export
from .figures.drawing import FigureCallback as FigureCallback
from .runs.build import from_preset as from_preset
from .runs.evaluation import evaluate as evaluate
from .runs.training import train as train
from .settings import Settings as Settings
