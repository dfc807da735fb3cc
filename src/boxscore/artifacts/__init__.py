"""Everything that boxscore stores: tables, model cards, execution records and the lease."""
