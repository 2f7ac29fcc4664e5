"""Rendering the charts of its report takes a third of a tiny run's time."""

from matplotlib.figure import Figure

_savefig = Figure.savefig


def savefig_without_svg(figure, file, **options):
    """The report's code still draws each chart, but matplotlib renders an empty picture."""
    if options.get("format") == "svg" and hasattr(file, "write"):
        file.write('<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>')
    else:
        _savefig(figure, file, **options)
