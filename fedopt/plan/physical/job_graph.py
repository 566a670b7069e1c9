"""The job graph, which is the fragments of a set of queries, and the reuse of fragments that already run."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedopt.plan.nodes import Scan, collect_scans
from fedopt.plan.physical.fragments import Fragment
from fedopt.plan.physical.stages import Edge, Stage

SINGLE_QUERY_NAME = "query"
"""The name of a query that is run by itself."""


@dataclass(frozen=True)
class JobGraph:
    """The fragments that compute a set of queries, and the edge that carries each query's result."""

    fragments: Sequence[Fragment] = ()
    """Each fragment comes after its inputs."""
    output_edges: Mapping[str, Edge] = field(default_factory=dict)
    """By query name. Each edge carries the columns of that query."""

    @property
    def scans(self) -> list[Scan]:
        """The distinct scans of streams and tables."""
        leaves = (fragment.root.node for fragment in self.fragments if not fragment.root.edges)
        return list(dict.fromkeys(scan for leaf in leaves for scan in collect_scans(leaf)))


def collect_upstream_fragments(
    edges: Iterable[Edge], find_fragment: Callable[[Stage], Fragment | None]
) -> list[Fragment]:
    """Return the fragments whose rows reach any of `edges`, in post-order.

    `find_fragment` returns the fragment with a given root stage, or None to end the traversal there. The cost
    is proportional to the result, and not to the whole graph.
    """
    fragments = []
    visited_stages = set()
    pending: list[Edge | Fragment] = [*reversed(list(edges))]  # A fragment is popped after its inputs.
    while pending:
        entry = pending.pop()
        if isinstance(entry, Fragment):
            fragments.append(entry)
        elif entry.producer not in visited_stages:
            visited_stages.add(entry.producer)
            if fragment := find_fragment(entry.producer):
                pending.append(fragment)
                pending.extend(reversed(fragment.inputs))
    return fragments


def select_upstream_fragments(fragments: Sequence[Fragment], edges: Iterable[Edge]) -> list[Fragment]:
    """Return those of `fragments` whose rows reach any of `edges`, in their original order."""
    fragments_by_root = {fragment.root: fragment for fragment in fragments}
    upstream_fragments = set(collect_upstream_fragments(edges, fragments_by_root.get))
    return [fragment for fragment in fragments if fragment in upstream_fragments]


def get_computation_key(fragment: Fragment) -> Hashable:
    """Return a key that is equal for fragments that run the same nodes in the same physical operator."""
    return fragment.engine, fragment.operator_tag, *(stage.node for stage in fragment.stages)


def reuse_fragments(
    new_graph: JobGraph, running_fragments: Sequence[Fragment], used_names: Collection[str]
) -> dict[Fragment, Fragment]:
    """Map each fragment of `new_graph` to the fragment that will compute its rows.

    That is one of `running_fragments` where one does the same computation on the same inputs. Otherwise it is
    the new fragment, reading from the replacements of its inputs, with a name that is not in `used_names`.
    """
    reusable_fragments = {
        (get_computation_key(fragment), *(edge.producer for edge in fragment.inputs)): fragment
        for fragment in running_fragments
    }
    names = set(used_names)
    new_roots: dict[Stage, Stage] = {}
    replacements = {}
    for fragment in new_graph.fragments:
        producers = (new_roots[edge.producer] for edge in fragment.inputs)
        replacement = reusable_fragments.get((get_computation_key(fragment), *producers))
        if not replacement or not _has_required_columns(replacement, fragment):
            name = _make_unique_name(fragment.name, names)
            names.add(name)
            replacement = _replace_inputs(fragment, name, new_roots)
        replacements[fragment] = replacement
        new_roots[fragment.root] = replacement.root
    return replacements


def replace_fragments(graph: JobGraph, replacements: Mapping[Fragment, Fragment]) -> JobGraph:
    """Return `graph` with every fragment replaced as in `replacements`, the result of `reuse_fragments`."""
    new_roots = {original.root: replacement.root for original, replacement in replacements.items()}
    output_edges = {
        name: replace(edge, producer=new_roots[edge.producer]) for name, edge in graph.output_edges.items()
    }
    return JobGraph(list(dict.fromkeys(replacements.values())), output_edges)


def _has_required_columns(running_fragment: Fragment, new_fragment: Fragment) -> bool:
    """Return whether `running_fragment` emits every column that the consumers of `new_fragment` require."""
    # A scan emits all the columns of its node, whichever its stage lists.
    return new_fragment.root.is_source or set(running_fragment.root.columns) >= set(new_fragment.root.columns)


def _make_unique_name(base_name: str, used_names: Collection[str]) -> str:
    """Return the first of `base_name`, `base_name.2`, `base_name.3`, ... that is not in `used_names`."""
    name = base_name
    suffix = 1
    while name in used_names:
        suffix += 1
        name = f"{base_name}.{suffix}"
    return name


def _replace_inputs(fragment: Fragment, name: str, new_roots: Mapping[Stage, Stage]) -> Fragment:
    """Return `fragment` under `name`, with each input's producer replaced as in `new_roots`."""
    has_same_inputs = all(new_roots[edge.producer] is edge.producer for edge in fragment.inputs)
    if name == fragment.name and has_same_inputs:
        return fragment
    new_stages: dict[Stage, Stage] = {}
    fused_edges = set()
    for stage in dict.fromkeys(fragment.stages):
        new_edges = []
        for edge in stage.edges:
            if edge in fragment.fused_edges:
                new_edge = replace(edge, producer=new_stages[edge.producer])
                fused_edges.add(new_edge)
            else:
                new_edge = replace(edge, producer=new_roots[edge.producer])
            new_edges.append(new_edge)
        stage_name = name if stage is fragment.root else stage.name
        new_stages[stage] = replace(stage, name=stage_name, edges=tuple(new_edges))
    return replace(fragment, root=new_stages[fragment.root], fused_edges=frozenset(fused_edges))
