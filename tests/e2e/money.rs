//! Cost, budgets and history.
