package cmdtree

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func newCompletionCommand(program string) *cobra.Command {
	return &cobra.Command{
		Use:   "completion bash|zsh|fish",
		Short: "Print a script with which a shell completes these commands",
		Long: `Print a script with which a shell completes these commands. To keep it, put the line
below in the shell's startup file. bash needs the package bash-completion, and zsh compinit.`,
		Example: fmt.Sprintf(`  source <(%[1]s completion bash)   # in ~/.bashrc
  source <(%[1]s completion zsh)    # in ~/.zshrc
  %[1]s completion fish | source    # in ~/.config/fish/config.fish`, program),
		Args:              Args(1, 1),
		ValidArgsFunction: Positions(Words("bash", "zsh", "fish")),
		RunE: func(cmd *cobra.Command, args []string) error {
			switch root, out := cmd.Root(), cmd.OutOrStdout(); args[0] {
			case "bash":
				return root.GenBashCompletionV2(out, true)
			case "zsh":
				return root.GenZshCompletion(out)
			case "fish":
				return root.GenFishCompletion(out, true)
			}
			return Usagef(cmd, "there is no script for %q; choose bash, zsh or fish", args[0])
		},
	}
}

// Files, Directories and Nothing complete an argument or a flag's value.
var (
	Files       = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	Directories = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs)
	Nothing     = cobra.FixedCompletions(nil, cobra.ShellCompDirectiveNoFileComp)
)

func Words(words ...string) cobra.CompletionFunc {
	return func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
		differs := func(word string) bool { return !strings.HasPrefix(word, typed) }
		return slices.DeleteFunc(slices.Clone(words), differs), cobra.ShellCompDirectiveNoFileComp
	}
}

// List completes the last item of a comma-separated list.
func List(item cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		last := strings.LastIndex(typed, ",") + 1
		words, directive := item(cmd, args, typed[last:])
		for i := range words {
			words[i] = typed[:last] + words[i]
		}
		return words, directive
	}
}

// Positions completes each positional argument with its own function, and offers nothing for further arguments.
func Positions(each ...cobra.CompletionFunc) cobra.CompletionFunc {
	return func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= len(each) {
			return Nothing(cmd, args, typed)
		}
		return each[len(args)](cmd, args, typed)
	}
}

// CompleteFlag says how to complete the value of a flag, which cmd must have.
func CompleteFlag(cmd *cobra.Command, name string, complete cobra.CompletionFunc) {
	if err := cmd.RegisterFlagCompletionFunc(name, complete); err != nil {
		panic(err)
	}
}

// completePaths sets up file or directory completion for each flag, by the placeholder in its help text.
func completePaths(cmd *cobra.Command) {
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		switch value, _ := pflag.UnquoteUsage(flag); value {
		case "file", "program":
			CompleteFlag(cmd, flag.Name, Files)
		case "directory":
			CompleteFlag(cmd, flag.Name, Directories)
		}
	})
	for _, sub := range cmd.Commands() {
		completePaths(sub)
	}
}
