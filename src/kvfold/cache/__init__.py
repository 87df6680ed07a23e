"""The paged cache: memory (`arena`, `pool`), sequences (`table`), and reuse (`prefix`, `disk`). It knows no model."""
