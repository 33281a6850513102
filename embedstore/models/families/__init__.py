"""Lists the kinds of model folder that embedstore can run.

To add one, write a module that is a `Family` and list it here.
"""

from embedstore.models.families import clip, open_clip, trained
from embedstore.models.family import Family

FAMILIES: tuple[Family, ...] = (clip, open_clip, trained)  # a folder that holds several is run by the first
