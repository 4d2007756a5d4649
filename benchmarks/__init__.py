"""The benchmarks. As a regular package, this comes before the `benchmarks` that Opacus installs."""
