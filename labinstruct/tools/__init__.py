"""Tools around the evaluator: drafting tasks, auditing and distilling a judge, and rating."""
