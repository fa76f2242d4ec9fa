import shutil
from pathlib import Path

import pytest


@pytest.fixture
def descent(project):
    """The toy project, with gradient descent on a parabola as a task and as a script."""
    shutil.copytree(Path(__file__).with_name("project"), project, dirs_exist_ok=True)
    return project
