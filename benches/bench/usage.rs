//! What processes have used, from Linux's /proc.

/// The sum of two neighbouring fields of `stat`, in seconds. The count starts after the program's name.
fn cpu_seconds(process: &str, first_field: usize) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    stat.rsplit(')').next().unwrap().split(' ').skip(first_field).take(2).flat_map(str::parse::<f64>).sum::<f64>()
        / 100.0
}

/// A process's CPU seconds so far, and its peak memory in MiB.
pub fn usage(pid: u32) -> (f64, f64) {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let peak: f64 = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
    (cpu_seconds(&pid.to_string(), 12), peak / 1024.0)
}

pub fn cpu_of_ended_children() -> f64 {
    cpu_seconds("self", 14)
}
