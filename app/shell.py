"""The frame around the pages: navigation, the state of the store, and live updates."""

import streamlit as st

from harness.core.errors import UsageError
from harness.reports.html import parts
from harness.store.location import Location, redact
from harness.store.reader import NoStore

from . import selection
from .live import Contents, LiveStore
from .views import compare, op, overview, run

_PAGES = {"overview": overview.show, "compare": compare.show, "run": run.show}
_FIRST_SWEEP = "python -m harness scenario=renlu_vgg11 seed=0..19"
_POLL_SECONDS = 2
_LAYOUT = "<style>.stMainBlockContainer { padding-top: 4rem; max-width: 88rem; }</style>"


def main() -> None:
    st.set_page_config(page_title="nan-harness", layout="wide")
    st.html(_LAYOUT + str(parts().style()))
    store = _live_store(Location.current().uri)
    if "version" not in st.session_state:
        store.refresh()
    contents = store.contents
    st.session_state["version"] = contents.version

    title, menu, where = st.columns([2, 5, 5], vertical_alignment="center")
    title.html(parts().heading("nan-harness"))
    with menu:
        page = selection.page(["overview", "compare", "op", "run"])
    where.text(str(store.location), width="stretch", text_alignment="right")
    try:
        if page == "op":
            op.show()
        elif contents.groups:
            if contents.trouble:
                _say_trouble(contents.trouble, "The store stopped answering. This view is older.")
            _PAGES[page](contents)
        else:
            _show_nothing(contents)
    except UsageError as error:
        _say_trouble(error, "This cannot be shown.")
    _follow(store)


@st.cache_resource(show_spinner=False)
def _live_store(uri: str) -> LiveStore:
    return LiveStore(Location(uri))


@st.fragment(run_every=_POLL_SECONDS)
def _follow(store: LiveStore) -> None:
    store.refresh_soon()
    if store.contents.version != st.session_state["version"]:
        st.rerun()


def _show_nothing(contents: Contents) -> None:
    if contents.trouble and not isinstance(contents.trouble, NoStore):
        _say_trouble(contents.trouble, "The store cannot be read.")
        return
    st.info("There is no store here yet." if contents.trouble else "The store holds no runs yet.")
    st.write("Run a sweep, and this page fills in as it goes:")
    st.code(_FIRST_SWEEP, language="bash")


def _say_trouble(error: UsageError, lead: str) -> None:
    st.error(lead)
    st.text(redact(str(error)))  # st.error would render the Markdown in it
