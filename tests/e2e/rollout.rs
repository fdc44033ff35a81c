//! Moving a pool to a new template.
