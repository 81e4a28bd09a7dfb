// Package cmdtree makes the commands of muster and muster-sync consistent in how they report usage errors, lay out
// their help, and complete in a shell.
package cmdtree

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// Help lists commands in the order in which they were added, which is the order in which people use them.
func init() { cobra.EnableCommandSorting = false }

// Finish is called once root has all its commands. It sets up errors and help, and adds "completion" and "help".
func Finish(root *cobra.Command) *cobra.Command {
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(flagError)
	root.SetUsageFunc(printUsage)
	root.AddCommand(newCompletionCommand(root.Name()))
	root.InitDefaultHelpCmd()
	help, _, _ := root.Find([]string{"help"})
	help.Use, help.Short, help.Long = "help [COMMAND...]", "Explain a command, with examples", ""
	help.Example = fmt.Sprintf("  %s help %s", root.Name(), root.Commands()[0].Name())
	help.Args = func(_ *cobra.Command, args []string) error {
		if _, rest, _ := root.Find(args); len(rest) > 0 {
			return Usagef(root, "there is no command %q", strings.Join(args, " "))
		}
		return nil
	}
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	completePaths(root)
	defaultArgs(root)
	return root
}

// Execute runs a command line, and returns the command that it named.
func Execute(ctx context.Context, root *cobra.Command, args []string) (*cobra.Command, error) {
	root.SetArgs(append([]string{}, args...)) // given nil, cobra reads os.Args
	if len(args) > 0 && len(args[0]) < 5 {
		root.SuggestionsMinimumDistance = 1 // at a distance of 2, a short word matches almost any other
	}
	cmd, err := root.ExecuteContextC(ctx)
	if cmd == root && err != nil && !IsUsage(err) {
		err = Usagef(root, "%s", strings.TrimSpace(err.Error())) // an unknown command
	}
	return cmd, err
}

// flagError says what kind of value a flag needs. pflag's own message names the Go function that failed.
func flagError(cmd *cobra.Command, err error) error {
	if bad, ok := errors.AsType[*pflag.InvalidValueError](err); ok {
		switch flag, kind := bad.GetFlag(), bad.GetFlag().Value.Type(); {
		case kind == "duration":
			return Usagef(cmd, "--%s %q is not a duration, such as 500ms, 30s or 1h30m", flag.Name, bad.GetValue())
		case errors.Is(err, strconv.ErrRange):
			return Usagef(cmd, "--%s %q is out of range", flag.Name, bad.GetValue())
		case errors.Is(err, strconv.ErrSyntax) && kind == "bool":
			return Usagef(cmd, "--%s %q is neither true nor false", flag.Name, bad.GetValue())
		case errors.Is(err, strconv.ErrSyntax) && strings.HasPrefix(kind, "uint"):
			return Usagef(cmd, "--%s %q is not a whole number from 0 up", flag.Name, bad.GetValue())
		case errors.Is(err, strconv.ErrSyntax):
			return Usagef(cmd, "--%s %q is not a whole number", flag.Name, bad.GetValue())
		}
	}
	if !cmd.HasParent() {
		return Usagef(cmd, "%w; flags go after the command", err)
	}
	return Usagef(cmd, "%w", err)
}

type usageError struct {
	cause   error
	command string
}

func (e usageError) Error() string {
	return fmt.Sprintf("%v\nRun '%s --help' for examples.", e.cause, e.command)
}

func (e usageError) Unwrap() error { return e.cause }

// Usagef returns a usage error, which points to the command's help.
func Usagef(cmd *cobra.Command, format string, args ...any) error {
	return usageError{fmt.Errorf(format, args...), cmd.CommandPath()}
}

func IsUsage(err error) bool {
	_, is := errors.AsType[usageError](err)
	return is
}

// Args is cobra.RangeArgs with an error that shows the usage line.
func Args(minArgs, maxArgs int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < minArgs:
			return Usagef(cmd, "too few arguments; usage: %s", cmd.UseLine())
		case len(args) > maxArgs:
			return Usagef(cmd, "unexpected argument %q; usage: %s", args[maxArgs], cmd.UseLine())
		}
		return nil
	}
}

// defaultArgs lets each command that has no Args take the arguments that its Use shows.
// "[NAME]" is optional, and with "..." any number is allowed.
func defaultArgs(cmd *cobra.Command) {
	for _, child := range cmd.Commands() {
		defaultArgs(child)
	}
	if cmd.Args == nil && !cmd.HasSubCommands() && !strings.Contains(cmd.Use, "...") {
		use, _, _ := strings.Cut(cmd.Use, " -")
		maxArgs := strings.Count(use, " ")
		cmd.Args = Args(maxArgs-strings.Count(use, " ["), maxArgs)
	}
}

// Require makes cmd fail with a usage error unless ok returns true. ok runs after the flags and arguments are checked.
func Require(cmd *cobra.Command, ok func(args []string) bool, message string) {
	defaultArgs(cmd)
	cmd.Args = cobra.MatchAll(cmd.Args, func(cmd *cobra.Command, args []string) error {
		if !ok(args) {
			return Usagef(cmd, "%s", message)
		}
		return nil
	})
}

// Exclusive makes it a usage error to give both flags.
func Exclusive(cmd *cobra.Command, one, other string) {
	given := cmd.Flags().Changed
	Require(cmd, func([]string) bool { return !given(one) || !given(other) },
		fmt.Sprintf("give --%s or --%s, but not both", one, other))
}

// Group makes cmd a command that only holds subcommands.
func Group(cmd *cobra.Command, commands ...*cobra.Command) *cobra.Command {
	var names []string
	for _, sub := range commands {
		if names = append(names, sub.Name()); sub.Name() == "list" {
			sub.Aliases = []string{"ls"}
		}
	}
	cmd.AddCommand(commands...)
	// If the subcommand is mistyped, report that, not its flags as unknown.
	cmd.FParseErrWhitelist.UnknownFlags = true
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if len(args) > 0 {
			return Usagef(cmd, "unknown command %q; choose from %s", args[0], strings.Join(names, ", "))
		}
		return Usagef(cmd, "say what to do: %s", strings.Join(names, ", "))
	}
	cmd.Run = func(*cobra.Command, []string) {} // cobra checks arguments only for runnable commands
	return cmd
}
