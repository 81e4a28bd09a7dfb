package testbed

import "github.com/muster/muster/internal/util/ports"

// Port is a port that no other test will take.
type Port = ports.Port

// ReservePort sets a free port aside until Release.
func ReservePort() (*Port, error) { return ports.Reserve() }
