"""A result that shows itself as a figure with a few sentences below, in a notebook or a file."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from recviz._storage import place
from recviz.view._charts import LEGEND
from recviz.view._host import in_jupyter

if TYPE_CHECKING:
    import plotly.graph_objects as go

# Pixels for a figure's titles.
_ABOVE = 105


def beside(figure: go.Figure, column: int, x: float, y: int, text: str) -> None:
    """Write to the right of a bar."""
    where = {"x": x, "y": y, "xref": f"x{column}", "yref": f"y{column}", "xshift": 3}
    figure.add_annotation(where, text=text, xanchor="left", showarrow=False, font_size=11)


def lay_out(
    figure: go.Figure, ticks: Sequence[str], barmode: str, line: int, below: int, gap: int
) -> None:
    """A bar for each tick, `line` pixels high. The legend is `gap` pixels into those `below`."""
    height = line * len(ticks) + 10
    figure.update_yaxes(
        tickvals=list(range(len(ticks))),
        ticktext=[f"{tick}  " for tick in ticks],
        range=[len(ticks) - 0.4, -0.6],
        showgrid=False,
        zeroline=False,
    )
    figure.update_layout(
        barmode=barmode,
        height=_ABOVE + height + below,
        margin={"t": _ABOVE, "b": below},
        plot_bgcolor="#f5f7f9",
        legend=LEGEND | {"y": -gap / height, "yanchor": "top"},
    )


class Report:
    def plot(self) -> go.Figure:
        raise NotImplementedError

    def _sentences(self) -> Sequence[str]:
        raise NotImplementedError

    def _paragraphs(self) -> str:
        texts = (re.sub("`([^`]*)`", r"<code>\1</code>", escape(s)) for s in self._sentences())
        lines = "".join(f'<p style="margin: 6px 0; max-width: 100ch">{text}</p>' for text in texts)
        return f'<div class="tex2jax_ignore mathjax_ignore">{lines}</div>'

    def to_html(self, path: str | os.PathLike[str], *, title: str | None = None) -> None:
        """Write the figure and the sentences as one file, which needs no network."""
        from recviz.view._page import write_figure

        file = place(path)
        write_figure(file, str(title or file.stem), self.plot(), self._paragraphs())

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if not in_jupyter():
            return print(repr(self))
        from recviz.view._bar_picture import bar_picture
        from recviz.view._drawing import WIDTH

        # With plotly's own output beside it, JupyterLab would show this at twice its size.
        picture = {"image/png": bar_picture(self.plot())}
        display(picture, raw=True, metadata={"image/png": {"width": WIDTH}})
        display({"text/html": self._paragraphs(), "text/plain": repr(self)}, raw=True)

    def _display_(self) -> Any:
        """What marimo shows."""
        import marimo

        return marimo.vstack([self.plot(), marimo.Html(self._paragraphs())])
