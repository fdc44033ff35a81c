//! `init`, `doctor` and `import`.
