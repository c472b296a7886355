from .api import Result as Result
from .api import register as register
from .batch.runner import register_batch as register_batch
from .config.loading import load_settings as load_settings
from .config.settings import Settings as Settings
from .errors import DrmimeError as DrmimeError
from .outputs.pair import Outputs as Outputs
from .outputs.pair import Selection as Selection
from .series.runner import register_series as register_series
from .transforms.series import Series as Series
from .transforms.series_serialization import load_series as load_series
from .transforms.transform import Transform as Transform
from .transforms.transform import load_transform as load_transform

__version__: str
