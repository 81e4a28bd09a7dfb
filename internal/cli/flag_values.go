package cli

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/plumbing/cmdtree"
)

// byteSize is a flag such as 1048576 or 64MiB.
type byteSize int64

func (s *byteSize) Type() string   { return "size" }
func (s *byteSize) String() string { return humanize.IBytes(uint64(*s)) }

func (s *byteSize) Set(text string) error {
	size, err := humanize.ParseBytes(text)
	if err != nil || size == 0 || size > math.MaxInt64 {
		return errors.New("give a positive size, such as 1048576 or 64MiB")
	}
	*s = byteSize(size)
	return nil
}

// seconds is the value of --auth-token-ttl.
type seconds time.Duration

func (s *seconds) Type() string   { return "seconds" }
func (s *seconds) String() string { return strconv.FormatInt(int64(time.Duration(*s)/time.Second), 10) }

func (s *seconds) Set(text string) error {
	count, err := strconv.ParseUint(text, 10, 32)
	if err != nil || count < 2 { // a token expires at the start of a second
		return errors.New("give a whole number of seconds, from 2 up")
	}
	*s = seconds(time.Duration(count) * time.Second)
	return nil
}

// hostAddress is the value of --advertise-addr.
type hostAddress netip.Addr

func addAdvertiseFlag(flags *pflag.FlagSet, address *netip.Addr) {
	flags.Var((*hostAddress)(address), "advertise-addr", "the IP `address` at which other nodes reach this one (default: the one that reaches the cluster)")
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

// logStore is the value of --log-store.
type logStore string

func addLogStoreFlag(cmd *cobra.Command, store *string, byDefault string) {
	cmd.Flags().Var((*logStore)(store), "log-store", `how the log is kept: "wal" or "bolt" (default`+byDefault+")")
	cmdtree.CompleteFlag(cmd, "log-store", cmdtree.Words("wal", "bolt"))
}

func (s *logStore) Type() string   { return "kind" }
func (s *logStore) String() string { return string(*s) }

func (s *logStore) Set(name string) error {
	if name != "" && name != "wal" && name != "bolt" {
		return fmt.Errorf(`%q is unknown: choose "wal" or "bolt"`, name)
	}
	*s = logStore(name)
	return nil
}

// splitList splits at commas, and drops the spaces and CRs that files bring along.
func splitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// unless returns a complaint if ok is false.
func unless(ok bool, format string, args ...any) string {
	if ok {
		return ""
	}
	return fmt.Sprintf(format, args...)
}

func within(flag string, n, least, most int) string {
	return unless(least <= n && n <= most, "%s is %d, but must be from %d to %d", flag, n, least, most)
}

// openInput opens a file, or for "-" stdin.
func openInput(cmd *cobra.Command, path string) (io.ReadCloser, error) {
	if path == "-" {
		return io.NopCloser(cmd.InOrStdin()), nil
	}
	return os.Open(path)
}
