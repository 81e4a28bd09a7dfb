package cmdtree

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"
)

const sectionAnnotation = "section"

// Heading adds commands to root. Help lists them under title.
func Heading(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title})
	for _, cmd := range commands {
		cmd.GroupID = title
	}
	root.AddCommand(commands...)
}

// Section adds the flags that add defines. Help lists them under title, after the command's own flags.
func Section(flags *pflag.FlagSet, title string, add func(*pflag.FlagSet)) {
	section := pflag.NewFlagSet(title, pflag.ContinueOnError)
	add(section)
	section.VisitAll(func(flag *pflag.Flag) { flag.Annotations = map[string][]string{sectionAnnotation: {title}} })
	flags.AddFlagSet(section)
}

func printUsage(cmd *cobra.Command) error {
	var text strings.Builder
	usage := cmd.UseLine()
	if cmd.HasAvailableSubCommands() {
		usage = cmd.CommandPath() + " COMMAND"
	}
	fmt.Fprintf(&text, "Usage:\n  %s\n\nExamples:\n%s\n", usage, cmd.Example)
	listCommands(&text, cmd)
	listFlags(&text, cmd)
	if cmd.HasAvailableSubCommands() {
		fmt.Fprintf(&text, "\nRun '%s --help' for a command's flags and examples.\n", usage)
	}
	_, err := io.WriteString(cmd.OutOrStderr(), text.String())
	return err
}

func listCommands(to io.Writer, cmd *cobra.Command) {
	rest := &cobra.Group{Title: "Commands"}
	if len(cmd.Groups()) > 0 {
		rest.Title = "This program"
	}
	for _, group := range append(slices.Clone(cmd.Groups()), rest) {
		heading := "\n" + group.Title + ":\n"
		for _, sub := range cmd.Commands() {
			if sub.GroupID == group.ID && !sub.Hidden {
				fmt.Fprintf(to, "%s  %-*s %s\n", heading, sub.NamePadding(), sub.Name(), sub.Short)
				heading = ""
			}
		}
	}
}

func listFlags(to io.Writer, cmd *cobra.Command) {
	sections := map[string]*pflag.FlagSet{}
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden || flag.Name == "help" {
			return
		}
		title := strings.Join(flag.Annotations[sectionAnnotation], "")
		if sections[title] == nil {
			sections[title] = pflag.NewFlagSet(title, pflag.ContinueOnError)
		}
		sections[title].AddFlag(flag)
	})
	columns, _, _ := term.GetSize(int(os.Stdout.Fd())) // 0 for a pipe, which turns wrapping off
	for _, title := range slices.Sorted(maps.Keys(sections)) {
		fmt.Fprintf(to, "\n%s:\n%s", cmp.Or(title, "Flags"), sections[title].FlagUsagesWrapped(max(columns, 0)))
	}
}
