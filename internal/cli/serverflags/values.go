package serverflags

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/util/cmdtree"
)

// byteSize is a flag such as 1048576 or 64MiB.
type byteSize int64

func (s *byteSize) Type() string { return "size" }

// String is "0" for a size that is unset, which the help then shows no default for.
func (s *byteSize) String() string {
	if *s == 0 {
		return "0"
	}
	return humanize.IBytes(uint64(*s))
}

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

// milliseconds is the value of etcd's two timing flags.
type milliseconds time.Duration

func (m *milliseconds) Type() string { return "milliseconds" }
func (m *milliseconds) String() string {
	return strconv.FormatInt(time.Duration(*m).Milliseconds(), 10)
}

func (m *milliseconds) Set(text string) error {
	count, err := strconv.ParseUint(text, 10, 32)
	if err != nil || count < 1 || count > 50_000 { // etcd's bounds
		return errors.New("give a whole number of milliseconds, from 1 to 50000")
	}
	*m = milliseconds(time.Duration(count) * time.Millisecond)
	return nil
}

// logStore is the value of --log-store.
type logStore string

// AddLogStore adds --log-store. byDefault completes the "(default" of its help.
func AddLogStore(cmd *cobra.Command, store *string, byDefault string) {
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

// SplitList splits at commas, and drops the spaces and CRs that files bring along.
func SplitList(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}
