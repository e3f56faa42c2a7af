//! Makes the library load the libpq of the PostgreSQL that it was built for.

fn main() {
    println!("cargo::rerun-if-env-changed=PQ_LIB_DIR");
    if let Ok(directory) = std::env::var("PQ_LIB_DIR") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-rpath,{directory}");
    }
}
