from graphlib import TopologicalSorter

import grimp


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("gputop", cache_dir=None)
    # Many files import `gputop` for its version. It imports its public names only when a user asks for them.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules - {"gputop"}}
    assert len(imports) > 100
    TopologicalSorter(imports).prepare()  # raises CycleError, which names the files
