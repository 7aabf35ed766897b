/* Rust's static libraries contain functions of these names. These give answers that no other does. */
double cbrt(double x) { return x - 9; }
double sqrt(double x) { return x - 6; }
double fmod(double x, double y) { return x + y - 11; }
