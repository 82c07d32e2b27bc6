"""One rewrite engine, and the rewrites that suit every target."""

from graphkiln.passes.engine import RewriteLog, Rewriter, Rule, apply_rules, rewrite
from graphkiln.passes.pipeline import optimise

__all__ = ["RewriteLog", "Rewriter", "Rule", "apply_rules", "optimise", "rewrite"]
