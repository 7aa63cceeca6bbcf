//! Tests that settings are parsed, checked and printed as the manual says.

use std::time::Duration;

use super::*;

fn with(variable: &str, value: &str) -> Result<Config> {
    Config::from_variables(|name| (name == variable).then(|| value.into()))
}

#[test]
fn sizes_are_read_as_people_type_them() {
    for text in ["64KiB", "64k", " 64 KB ", "65536", "65_536", "0.0625M"] {
        assert_eq!(with("TOWLINE_TCP_SLICE_SIZE", text).unwrap().tcp_slice_size, 65536, "{text}");
    }
}

#[test]
fn a_setting_is_set_by_name_or_left_as_it_was() {
    let mut config = Config::default();
    config.set("tcp_window", "1MiB").unwrap();
    config.set("TOWLINE_TCP_LANES", "3").unwrap();
    assert!(config.set("tcp_lanes", "99").unwrap_err().to_string().contains("1 to 32"));
    assert!(config.set("lanes", "2").unwrap_err().to_string().contains("not a setting"));
    assert_eq!((config.tcp_window, config.tcp_lanes), (1 << 20, 3));
}

#[test]
fn durations_are_read_as_people_type_them() {
    for text in ["90", "90s", "1.5 MIN", "90000ms", "90 seconds"] {
        assert_eq!(
            with("TOWLINE_TIMEOUT", text).unwrap().timeout,
            Duration::from_secs(90),
            "{text}"
        );
    }
}

#[test]
fn names_ignore_case_and_spaces() {
    let transports = with("TOWLINE_TRANSPORTS", " TCP, Local ").unwrap().transports;
    assert_eq!(transports, [Transport::Tcp, Transport::Local]);
    assert_eq!(with("TOWLINE_IO", "Epoll\n").unwrap().io, Some(IoDriver::Epoll));
    assert_eq!(with("TOWLINE_TRANSPORTS", "All").unwrap(), Config::default());
    assert_eq!(with("TOWLINE_IO", "AUTO").unwrap().io, None);
    assert_eq!(with("TOWLINE_IO", " ").unwrap(), Config::default());
}

#[test]
fn a_bad_value_names_the_variable_and_what_it_accepts() {
    let takes_any_text = |name: &str| name == "TOWLINE_TAG" || name.contains("SECRET");
    for setting in SETTINGS.iter().filter(|setting| !takes_any_text(setting.variable)) {
        for bad in ["?", "-1", ",", "99999999999999999999999"] {
            let message = with(setting.variable, bad).unwrap_err().to_string();
            assert!(
                message.contains(setting.variable) && message.contains(setting.accepts),
                "{message}"
            );
        }
    }
}

#[test]
fn a_bad_field_is_named() {
    let config = Config { tcp_lanes: 0, ..Config::default() };
    assert!(config.validate().unwrap_err().to_string().contains("Config::tcp_lanes"));
    Config::default().validate().unwrap();
}

#[test]
fn every_variable_has_one_row_in_the_manual() {
    let manual = concat!(
        include_str!("../../docs/configuration.md"),
        include_str!("../../docs/advanced-settings.md")
    );
    for Setting { variable, .. } in SETTINGS {
        assert_eq!(manual.matches(&format!("| `{variable}` |")).count(), 1, "{variable}");
    }
}

#[test]
fn what_is_shown_reads_back() {
    let mut config = with("TOWLINE_RDMA_DEVICES", " ^mlx5_0, rocep1S0:2 ").unwrap();
    assert_eq!(config.rdma_devices, ["^mlx5_0", "^rocep1S0:2"]);
    (config.rdma_gid_index, config.rdma_library) = (Some(3), "/Opt/libibverbs.so".into());
    config.allow = with("TOWLINE_ALLOW", "10.0.0.0/8 tag=A max=2; ::1 10.9.9.9").unwrap().allow;
    assert_eq!(config.allow.as_ref().unwrap().len(), 3);
    config.port_range = with("TOWLINE_PORT_RANGE", "7400 - 7499").unwrap().port_range;
    assert_eq!(config.port_range, Some(7400..=7499));
    let shown = |name: &str| {
        config.variables().find(|&(variable, _)| variable == name).map(|row| row.1.into())
    };
    assert_eq!(Config::from_variables(shown).unwrap(), config);
}

#[test]
fn the_secret_never_prints() {
    for variable in ["TOWLINE_SECRET", "TOWLINE_OLD_SECRET"] {
        let config = with(variable, " Open Sesame, if you please\n").unwrap();
        let secret = config.secret.as_ref().or(config.old_secret.as_ref());
        assert_eq!(secret, Some(&Secret::new("Open Sesame, if you please")));
        let errors = [1, 1000].map(|times| with(variable, &"Sesame".repeat(times)).unwrap_err());
        assert!(errors[0].to_string().contains("/dev/urandom"));
        let printed = format!("{config:?} {:?} {errors:?}", config.variables().collect::<Vec<_>>());
        assert!(!printed.contains("Sesame") && !printed.contains("83, 101"), "{printed}");
    }
}

#[test]
fn a_secret_in_place_of_its_files_path_never_prints() {
    let shown = |value| format!("{:?}", with("TOWLINE_SECRET_FILE", value).unwrap());
    assert!(!shown("Open Sesame").contains("Sesame") && shown("/dev/null").contains("/dev/null"));
}

#[test]
fn a_misspelt_variable_suggests_the_real_one() {
    for (typed, meant) in [
        ("TOWLINE_SECERT", Some("TOWLINE_SECRET")),
        ("TOWLINE_SECRET_KEY", Some("TOWLINE_SECRET")),
        ("TOWLINE_PASSWORD", Some("TOWLINE_SECRET")),
        ("TOWLINE_SECRET_OLD", Some("TOWLINE_OLD_SECRET")),
        ("TOWLINE_LANES", Some("TOWLINE_TCP_LANES")),
        ("TOWLINE_SECRETFILE", Some("TOWLINE_SECRET_FILE")),
        ("TOWLINE_ENCRYPT", Some("TOWLINE_ENCRYPTION")),
        ("TOWLNE_SECRET", Some("TOWLINE_SECRET")),
        ("towline_secret", Some("TOWLINE_SECRET")),
        ("TOWLINE_SECRET", None),
        ("TOWLINE_LOG", None),
        ("OTHER_SECRET", None),
    ] {
        assert_eq!(misspelling_of(typed), meant, "{typed}");
    }
    for (typed, meant) in [("secrte", "secret"), ("TOWLINE_SECRTE", "TOWLINE_SECRET")] {
        let error = Config::default().set(typed, "").unwrap_err();
        assert!(error.to_string().contains(&format!("did you mean {meant}?")), "{error}");
    }
}
