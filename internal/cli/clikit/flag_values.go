package clikit

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// hostAddress is the value of --advertise-addr.
type hostAddress netip.Addr

func AddAdvertiseFlag(flags *pflag.FlagSet, address *netip.Addr) {
	flags.Var((*hostAddress)(address), "advertise-addr",
		"the IP `address` at which other nodes reach this one (default: the one that reaches the cluster)")
}

func (a *hostAddress) Type() string { return "address" }

func (a *hostAddress) String() string {
	text, _ := netip.Addr(*a).MarshalText() // empty if there is none
	return string(text)
}

func (a *hostAddress) Set(text string) error {
	address := (*netip.Addr)(a)
	if err := address.UnmarshalText([]byte(strings.Trim(text, "[]"))); err != nil || address.IsUnspecified() {
		return errors.New("that is not the IP address of a host")
	}
	return nil
}

// OpenInput opens a file, or for "-" stdin.
func OpenInput(cmd *cobra.Command, path string) (io.ReadCloser, error) {
	if path == "-" {
		return io.NopCloser(cmd.InOrStdin()), nil
	}
	return os.Open(path)
}
