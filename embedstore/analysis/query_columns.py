"""Decides which of a store's columns a SQL query can see, from the syntax tree that DuckDB's parser gives."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from embedstore.tables.database import Database, mentioned

Node = dict[str, Any]

VIEWS = {"embeddings", "failures", "predictions", "class_accuracy", "confusion"}

# These use columns without naming them: `*` and COLUMNS(...), `#2`, DESCRIBE and SUMMARIZE, PIVOT and UNPIVOT.
WILDCARD_NODES = {"STAR", "POSITIONAL_REFERENCE", "SHOW_REF", "PIVOT"}

# Any other table function may look at a view, as query_table() and duckdb_columns() do.
PLAIN_TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "read_csv", "read_json", "read_parquet"}
DATA_FILE_SUFFIXES = (".csv", ".json", ".jsonl", ".parquet")


def visible_columns(db: Database, query: str, columns: Sequence[str]) -> list[str]:
    """Returns those of `columns` that can affect the query's result. When in doubt, it returns all of them."""
    serialised = db.query("SELECT json_serialize_sql(?::VARCHAR)", [query])[0][0].as_py()
    try:
        tree = json.loads(serialised)
    except (ValueError, RecursionError):
        return list(columns)
    if tree["error"]:  # a syntax error, or a statement other than SELECT
        return list(columns)

    nodes = list(_walk(tree))
    if any(map(_is_wildcard, nodes)) or _reads_unknown_table(nodes) or _uses_whole_row(nodes):
        return list(columns)
    return mentioned(columns, query)


def _walk(tree: Node) -> Iterator[Node]:
    """Yields every node of a syntax tree."""
    pending: list[object] = [tree]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)


def _is_wildcard(node: Node) -> bool:
    """Returns whether this node can use a column that the query does not name."""
    node_type = str(node.get("type"))
    if node_type == "JOIN":
        return bool(node.get("ref_type") == "NATURAL")
    if node_type == "BASE_TABLE":
        return bool(node.get("column_name_alias"))  # `embeddings e(a, b)` renames columns by position
    if node_type == "TABLE_FUNCTION":
        return node["function"].get("function_name") not in PLAIN_TABLE_FUNCTIONS
    return node_type in WILDCARD_NODES


def _reads_unknown_table(nodes: Sequence[Node]) -> bool:
    """Returns whether the query reads a table that may describe the views, such as information_schema.columns."""
    known = set(VIEWS)
    for node in nodes:
        with_clause = node.get("cte_map", {}).get("map", [])
        known.update(entry["key"].lower() for entry in with_clause)
    tables = [node["table_name"].lower() for node in nodes if node.get("type") == "BASE_TABLE"]
    return any(table not in known and not table.endswith(DATA_FILE_SUFFIXES) for table in tables)


def _uses_whole_row(nodes: Sequence[Node]) -> bool:
    """Returns whether the query uses a table's name as a value, as in `SELECT e FROM embeddings e`."""
    table_names = {"embeddings"}
    value_names = set()
    for node in nodes:
        if node.get("type") in ("BASE_TABLE", "JOIN", "SUBQUERY") and "class" not in node and node.get("alias"):
            table_names.add(node["alias"].lower())
        elif node.get("type") == "COLUMN_REF":
            value_names.add(node["column_names"][-1].lower())
        elif node.get("type") == "FUNCTION":  # in `e.to_json()`, the parser takes `e` for a schema
            value_names.add(node.get("schema", "").lower())
    return not table_names.isdisjoint(value_names)
