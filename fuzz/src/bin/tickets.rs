#![no_main]

towline_fuzz::target!();
