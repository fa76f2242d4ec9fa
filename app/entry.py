"""The script that Streamlit runs. As a script, it cannot import its neighbours relatively."""

from importlib import import_module

import_module("harness.app.shell").main()
