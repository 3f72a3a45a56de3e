"""Acting on a PrunePlan: try it in place, then serve smaller tables."""
