"""Reads a MATLAB or Octave file that sets up data, without running it as a program.

Such a file assigns tables to variables, and may then convert their units or edit their rows. That
much of the language is understood here: assignments, indexing, arithmetic element by element, and
`if`. Any other statement is refused with its line, since skipping it could leave a table wrong.
"""

from hotloop._files.matlab.script import Constants, read_variables
from hotloop._files.matlab.tables import Literal

__all__ = ["Constants", "Literal", "read_variables"]
