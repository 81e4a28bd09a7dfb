// Package keys has the commands that read, write and watch keys.
package keys

import (
	"context"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
)

// leaseFlags put a written key under a lease.
type leaseFlags struct {
	id  int64
	ttl time.Duration
}

func addLeaseFlags(cmd *cobra.Command) *leaseFlags {
	f := &leaseFlags{}
	cmd.Flags().DurationVar(&f.ttl, "ttl", 0, "delete the key after this long, by a new lease")
	cmd.Flags().Int64Var(&f.id, "lease", 0, "delete the key when the lease with this `id` ends")
	cmdtree.Exclusive(cmd, "ttl", "lease")
	return f
}

func (f *leaseFlags) lease(ctx context.Context, c *client.Client) (client.LeaseID, error) {
	if f.ttl != 0 {
		return c.Grant(ctx, f.ttl)
	}
	return client.LeaseID(f.id), nil
}

func NewSetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:        "set KEY VALUE",
		Short:      "Write a key",
		SuggestFor: []string{"put"},
		Example: `  muster set --prefix trial1 master 10.0.0.7:29500
  muster set --ttl 30s maintenance yes
  muster set config --file config.json`,
		Args: cmdtree.Args(1, 2),
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.KeyNames)
	leasing := addLeaseFlags(cmd)
	file := cmd.Flags().String("file", "", "take the value from this `file`, byte for byte; - is stdin")
	cmdtree.Require(cmd, func(args []string) bool { return (*file != "") != (len(args) == 2) },
		"give either a VALUE or --file")
	var value []byte
	// Before the timeout starts, since a pipe may be slow.
	cmd.PreRunE = func(cmd *cobra.Command, args []string) (err error) {
		if *file == "" {
			value = []byte(args[1])
			return nil
		}
		value, err = readValue(cmd, *file)
		return err
	}
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		lease, err := leasing.lease(ctx, c)
		if err != nil {
			return err
		}
		result, err := c.Txn(ctx, client.If().Then(client.OpSet(args[0], value, client.WithLease(lease))))
		if err != nil || !clikit.WantsJSON(cmd) {
			return err
		}
		return clikit.PrintJSON(cmd, struct {
			Revision int64          `json:"revision"`
			Lease    client.LeaseID `json:"lease,omitempty,string"`
		}{result.Revision, lease})
	})
	return cmd
}

func readValue(cmd *cobra.Command, path string) ([]byte, error) {
	source, err := clikit.OpenInput(cmd, path)
	if err != nil {
		return nil, err
	}
	defer source.Close()
	value, err := io.ReadAll(io.LimitReader(source, request.MaxValueBytes+1))
	if len(value) > request.MaxValueBytes {
		return nil, fmt.Errorf("the value in %q is over the limit of %d bytes; store it elsewhere, and its address "+
			"here", path, request.MaxValueBytes)
	}
	return value, err
}

func NewAddCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "add KEY N",
		Short: "Add to a counter, and print the sum",
		Long:  "Add N to a counter kept as decimal text, and print the sum. A missing key counts as 0.",
		Example: `  rank=$(( $(muster add --prefix trial1 arrived 1) - 1 ))
  muster add free-slots -1`,
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.KeyNames)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		delta, err := strconv.ParseInt(args[1], 10, 64)
		if err != nil {
			return cmdtree.Usagef(cmd, "N is %s, which is not a whole number from %d to %d",
				clikit.Quoted(args[1]), math.MinInt64, math.MaxInt64)
		}
		sum, err := c.Add(ctx, args[0], delta)
		if err != nil {
			return err
		}
		return clikit.PrintNumber(cmd, "sum", sum)
	})
	return cmd
}

var negativeNumber = regexp.MustCompile(`^-\d+$`)

// AllowNegativeAddend rewrites "add KEY -1", which would be read as a flag, to "add KEY -- -1".
func AllowNegativeAddend(args []string) []string {
	i := slices.IndexFunc(args, negativeNumber.MatchString)
	if i < 0 || args[0] != "add" || slices.Contains(args, "--") {
		return args
	}
	return slices.Concat(args[:i], args[i+1:], []string{"--", args[i]})
}

func NewCASCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cas KEY OLD NEW",
		Short: "Write a key only if it holds an expected value",
		Long: `Write NEW if the key holds OLD, or with --absent and no OLD, if it does not exist.
Either way, print the value that the key is left with. Exit with 1 if it was not written.`,
		Example: `  muster cas phase loading training
  muster cas --absent leader "$(hostname)"   # one caller wins, and all print its name`,
		Args: cmdtree.Args(2, 3),
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.KeyNames)
	leasing := addLeaseFlags(cmd)
	absent := cmd.Flags().Bool("absent", false, "require that the key does not exist")
	cmdtree.Require(cmd, func(args []string) bool { return *absent == (len(args) == 2) },
		"give either KEY OLD NEW or --absent KEY NEW")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		lease, err := leasing.lease(ctx, c)
		if err != nil {
			return err
		}
		var current client.KeyValue
		var swapped bool
		if *absent {
			current, swapped, err = c.SetIfAbsent(ctx, args[0], []byte(args[1]), client.WithLease(lease))
		} else {
			current, swapped, err = c.CompareAndSet(ctx, args[0], []byte(args[1]), []byte(args[2]),
				client.WithLease(lease))
		}
		if err != nil {
			return err
		}
		return reportSwap(cmd, current, swapped)
	})
	return cmd
}

func reportSwap(cmd *cobra.Command, current client.KeyValue, swapped bool) (err error) {
	if clikit.WantsJSON(cmd) {
		err = clikit.PrintJSON(cmd, struct {
			Swapped bool `json:"swapped"`
			clikit.KeyJSON
		}{swapped, clikit.KeyJSONOf(current, true)})
	} else if current.Exists() {
		err = printValue(cmd, current.Value, "\n")
	}
	switch {
	case err != nil || swapped:
		return err
	case current.Exists():
		return clikit.ExitErrorf(clikit.ExitNo,
			"not written: %s holds %s", clikit.Quoted(current.Key), clikit.Quoted(current.Value))
	default:
		return clikit.ExitErrorf(clikit.ExitNo,
			"not written: there is no key %s; --absent creates one", clikit.Quoted(current.Key))
	}
}

func NewDelCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:        "del KEY",
		Short:      "Delete a key, or everything below a prefix",
		SuggestFor: []string{"delete", "remove", "rm"},
		Long: `Delete a key, and exit with 1 if there was none.
With --all and no KEY, delete everything below --prefix, and print the number of keys.`,
		Example: `  muster del greeting
  muster del --all --prefix trial1   # leaves trial10 alone`,
		Args: cmdtree.Args(0, 1),
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.KeyNames)
	all := cmd.Flags().Bool("all", false, "delete everything below --prefix")
	cmdtree.Require(cmd, func(args []string) bool { return *all != (len(args) == 1) }, "give either a KEY or --all")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		switch {
		case !*all:
			return deleteKey(ctx, cmd, c, args[0])
		case c.Prefix() == "":
			return cmdtree.Usagef(cmd, "--all needs a --prefix, so that an unset variable cannot empty the store")
		}
		deleted, err := c.DeletePrefix(ctx, "")
		if err != nil {
			return err
		}
		return clikit.PrintNumber(cmd, "deleted", deleted)
	})
	return cmd
}

func deleteKey(ctx context.Context, cmd *cobra.Command, c *client.Client, key string) error {
	existed, err := c.Delete(ctx, key)
	switch {
	case err != nil:
		return err
	case !existed:
		return clikit.ExitErrorf(clikit.ExitNo, "there is no key %s", clikit.Quoted(key))
	case clikit.WantsJSON(cmd):
		return clikit.PrintNumber(cmd, "deleted", 1)
	default:
		return nil
	}
}
